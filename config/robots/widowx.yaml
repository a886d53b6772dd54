# WidowX-250 6-DoF (Interbotix xs_sdk, robot name wx250s), by joint commands.
# Follows the driver's sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
joint_states: [wx250s/joint_states]
description_topic: wx250s/robot_description

joints:
  waist: {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
  shoulder: {unit: rad, min: -1.88, max: 1.98, max_velocity: 1.5}
  elbow: {unit: rad, min: -2.14, max: 1.60, max_velocity: 1.5}
  forearm_roll: {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
  wrist_angle: {unit: rad, min: -1.74, max: 2.14, max_velocity: 1.5}
  wrist_rotate: {unit: rad, min: -3.14, max: 3.14, max_velocity: 1.5}
grippers:  # Check: the gripper must be in linear_position mode, where a command is the finger's position in metres.
  left_finger: {open: 0.037, closed: 0.015, stroke_s: 0.4}

actions:
  joint_single: [waist, shoulder, elbow, forearm_roll, wrist_angle, wrist_rotate, null, left_finger]

outputs:
  - type: interbotix_xs_msgs/msg/JointGroupCommand
    topic: wx250s/commands/joint_group
    constants: {name: arm}  # Check: its profile_velocity must be 0, or each command is spread over 2 s.
    fields:  # Check: the order of groups.arm in the motor configuration, and that the group is in position mode.
      cmd: [waist, shoulder, elbow, forearm_roll, wrist_angle, wrist_rotate]
  - type: interbotix_xs_msgs/msg/JointSingleCommand
    topic: wx250s/commands/joint_single
    constants: {name: gripper}
    fields: {cmd: left_finger}

teleop:
  inputs:  # A second arm of the same model, with its torque off.
    - type: JointState
      topic: leader/joint_states
      joints: [waist, shoulder, elbow, forearm_roll, wrist_angle, wrist_rotate, left_finger]
