# SO-101 follower and leader (so101-ros-physical-ai, on feetech_ros2_driver), by a forward controller.
# Follows the driver's sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:
  primary: static_camera/image_raw
  wrist: follower/image_raw
joint_states: [follower/joint_states]
description_topic: follower/robot_description

joints:  # Check: other drivers have other names and zeros.
  shoulder_pan: {unit: rad, min: -1.91, max: 1.91, max_velocity: 2}
  shoulder_lift: {unit: rad, min: -1.745, max: 1.745, max_velocity: 2}
  elbow_flex: {unit: rad, min: -1.69, max: 1.69, max_velocity: 2}
  wrist_flex: {unit: rad, min: -1.65, max: 1.65, max_velocity: 2}
  wrist_roll: {unit: rad, min: -2.74, max: 2.84, max_velocity: 2}
grippers:  # Check: read both from the joint states, as they follow the calibration.
  gripper: {open: 1.745, closed: -0.03, stroke_s: 0.4}

actions:
  joint_single: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll, null, null, gripper]

outputs:
  - type: Float64MultiArray
    topic: follower/forward_controller/commands
    joints: &all [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll, gripper]

teleop:
  inputs:
    - {type: JointState, topic: leader/joint_states, joints: *all}

# LeRobot data in degrees, with the gripper from 0 to 100.
# Check: older data is in -100..100, and zeros follow the calibration. docs/robots.md has the formulas.
data_set:
  cameras: {primary: observation.images.front, wrist: observation.images.wrist}
  actions: &columns
    shoulder_pan: {name: shoulder_pan.pos, scale: 0.01745329}
    shoulder_lift: {name: shoulder_lift.pos, scale: 0.01745329}
    elbow_flex: {name: elbow_flex.pos, scale: 0.01745329}
    wrist_flex: {name: wrist_flex.pos, scale: 0.01745329}
    wrist_roll: {name: wrist_roll.pos, scale: 0.01745329}
    gripper: {name: gripper.pos, scale: 0.01775, offset: -0.03}
  state: *columns
