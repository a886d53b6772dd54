# Mobile ALOHA (Interbotix/aloha): two followers, two leaders and a SLATE base.
# Follows the drivers' sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:
  primary: cam_high/camera/color/image_rect_raw
  wrist: cam_right_wrist/camera/color/image_rect_raw  # or cam_left_wrist, if that arm does the work
joint_states:  # Both arms use the same names, so each gets a prefix here.
  - {topic: follower_left/joint_states, prefix: left/}
  - {topic: follower_right/joint_states, prefix: right/}

joints:
  left/waist: &waist {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
  left/shoulder: &shoulder {unit: rad, min: -1.85, max: 1.25, max_velocity: 1.5}
  left/elbow: &elbow {unit: rad, min: -1.76, max: 1.6, max_velocity: 1.5}
  left/forearm_roll: &forearm_roll {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
  left/wrist_angle: &wrist_angle {unit: rad, min: -1.86, max: 2.23, max_velocity: 1.5}
  left/wrist_rotate: &wrist_rotate {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
  right/waist: *waist
  right/shoulder: *shoulder
  right/elbow: *elbow
  right/forearm_roll: *forearm_roll
  right/wrist_angle: *wrist_angle
  right/wrist_rotate: *wrist_rotate
# Check: the grippers must be in current_based_position mode, where a command is the motor's angle. The bring-up
# leaves them in linear_position, where it is metres. The state is a finger's position.
grippers:
  left/gripper:
    open: 1.6214
    closed: 0.6197
    state: {joint: left/left_finger, open: 0.0579, closed: 0.0440}
  right/gripper:
    open: 1.6214
    closed: 0.6197
    state: {joint: right/left_finger, open: 0.0579, closed: 0.0440}
base:
  forward: {max_velocity: 0.3, max_acceleration: 1, deadband: 0.005}
  yaw: {max_velocity: 0.6, max_acceleration: 2, deadband: 0.01}

actions:
  bimanual_nav:
    [left/waist, left/shoulder, left/elbow, left/forearm_roll, left/wrist_angle, left/wrist_rotate, left/gripper,
     right/waist, right/shoulder, right/elbow, right/forearm_roll, right/wrist_angle, right/wrist_rotate, right/gripper,
     base.forward, base.yaw]

outputs:
  - type: interbotix_xs_msgs/msg/JointGroupCommand
    topic: follower_left/commands/joint_group
    constants: {name: arm}
    fields:
      cmd: &left [left/waist, left/shoulder, left/elbow, left/forearm_roll, left/wrist_angle, left/wrist_rotate]
  - type: interbotix_xs_msgs/msg/JointSingleCommand
    topic: follower_left/commands/joint_single
    constants: {name: gripper}
    fields: {cmd: left/gripper}
  - type: interbotix_xs_msgs/msg/JointGroupCommand
    topic: follower_right/commands/joint_group
    constants: {name: arm}
    fields:
      cmd: &right [right/waist, right/shoulder, right/elbow, right/forearm_roll, right/wrist_angle, right/wrist_rotate]
  - type: interbotix_xs_msgs/msg/JointSingleCommand
    topic: follower_right/commands/joint_single
    constants: {name: gripper}
    fields: {cmd: right/gripper}
  - type: Twist
    topic: mobile_base/cmd_vel  # Check: the bring-up's joystick node must not publish here too.
    drives: base
    controller_timeout_s: 0.3
    lead_s: 0  # 0.26 for a policy trained on the original data, whose base values lag the arms

teleop:
  inputs:
    - type: JointState
      topic: leader_left/joint_states
      prefix: left/
      joints: *left
      grippers:
        left/gripper: {joint: left/gripper, open: 0.8298, closed: -0.0552}
    - type: JointState
      topic: leader_right/joint_states
      prefix: right/
      joints: *right
      grippers:
        right/gripper: {joint: right/gripper, open: 0.8298, closed: -0.0552}
    - {type: Twist, topic: teleop/cmd_vel, drives: base}

# LeRobot data in radians, with grippers from 0 closed to 1 open.
data_set:
  cameras: {primary: observation.images.cam_high, wrist: observation.images.cam_right_wrist}
  actions:
    <<: &arms
      left/waist: {name: left_waist, scale: 1}
      left/shoulder: {name: left_shoulder, scale: 1}
      left/elbow: {name: left_elbow, scale: 1}
      left/forearm_roll: {name: left_forearm_roll, scale: 1}
      left/wrist_angle: {name: left_wrist_angle, scale: 1}
      left/wrist_rotate: {name: left_wrist_rotate, scale: 1}
      right/waist: {name: right_waist, scale: 1}
      right/shoulder: {name: right_shoulder, scale: 1}
      right/elbow: {name: right_elbow, scale: 1}
      right/forearm_roll: {name: right_forearm_roll, scale: 1}
      right/wrist_angle: {name: right_wrist_angle, scale: 1}
      right/wrist_rotate: {name: right_wrist_rotate, scale: 1}
    left/gripper: {name: left_gripper, scale: 1.0017, offset: 0.6197}
    right/gripper: {name: right_gripper, scale: 1.0017, offset: 0.6197}
    # Check: for data with 14 values, remove these two and write null for them under `actions` above.
    base.forward: {name: "action:14", scale: 1}
    base.yaw: {name: "action:15", scale: 1}
  state:
    <<: *arms
    left/left_finger: {name: left_gripper, scale: 0.0139, offset: 0.0440}
    right/left_finger: {name: right_gripper, scale: 0.0139, offset: 0.0440}
