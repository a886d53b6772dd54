# The simulator's mobile bimanual robot, in Mobile ALOHA's order: flower-vla sim --task bimanual-pick
# Position and velocity limits come from robot_description.
version: 1

cameras:
  primary: primary_camera/image_raw
  wrist: wrist_camera/image_raw
joint_states: [joint_states]

joints:
  left_waist: &joint {unit: rad, max_acceleration: 20}
  left_shoulder: *joint
  left_elbow: *joint
  left_forearm_roll: *joint
  left_wrist_angle: *joint
  left_wrist_rotate: *joint
  right_waist: *joint
  right_shoulder: *joint
  right_elbow: *joint
  right_forearm_roll: *joint
  right_wrist_angle: *joint
  right_wrist_rotate: *joint
grippers:
  left_gripper: &gripper {open: 0.06, closed: 0, stroke_s: 0.1}
  right_gripper: *gripper
base:
  forward: {max_velocity: 0.6, max_acceleration: 5}
  yaw: {max_velocity: 1.2, max_acceleration: 10}

actions:
  bimanual_nav:
    [left_waist, left_shoulder, left_elbow, left_forearm_roll, left_wrist_angle, left_wrist_rotate, left_gripper,
     right_waist, right_shoulder, right_elbow, right_forearm_roll, right_wrist_angle, right_wrist_rotate, right_gripper,
     base.forward, base.yaw]

outputs:
  - type: JointTrajectory
    topic: left_arm_controller/joint_trajectory
    joints: &left
      [left_waist, left_shoulder, left_elbow, left_forearm_roll, left_wrist_angle, left_wrist_rotate, left_gripper]
  - type: JointTrajectory
    topic: right_arm_controller/joint_trajectory
    joints: &right
      [right_waist, right_shoulder, right_elbow, right_forearm_roll, right_wrist_angle, right_wrist_rotate,
       right_gripper]
  - type: Twist
    topic: cmd_vel
    drives: base
    controller_timeout_s: 0.25

teleop:
  inputs:
    - {type: JointState, topic: teleop/left_arm, joints: *left}
    - {type: JointState, topic: teleop/right_arm, joints: *right}
    - {type: Twist, topic: teleop/cmd_vel, drives: base}

safety:
  blend_s: 0.2
  max_input_age_s: 1.0  # a simulator on a busy computer stalls now and then
