# Franka FR3 with its hand (franka_ros2), by a trajectory controller on the effort interface.
# Follows the driver's sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
# Not the merged joint_states, which goes on with fresh stamps after the driver has died.
joint_states: [franka/joint_states, franka_gripper/joint_states]

joints:  # Check: a Panda has other names and ranges.
  fr3_joint1: {unit: rad, min: -2.74, max: 2.74, max_velocity: 0.75}
  fr3_joint2: {unit: rad, min: -1.78, max: 1.78, max_velocity: 0.75}
  fr3_joint3: {unit: rad, min: -2.90, max: 2.90, max_velocity: 0.75}
  fr3_joint4: {unit: rad, min: -3.04, max: -0.16, max_velocity: 0.75}
  fr3_joint5: {unit: rad, min: -2.80, max: 2.80, max_velocity: 1.0}
  fr3_joint6: {unit: rad, min: 0.55, max: 4.51, max_velocity: 1.0}
  fr3_joint7: {unit: rad, min: -3.01, max: 3.01, max_velocity: 1.0}
grippers:
  # Check: default_grasp_epsilon in franka_gripper_node.yaml must be 0.08, or the hand lets go of what it grasps.
  # Half the opening width. The hand aborts a goal beyond its homed width, and is busy for a second with each goal.
  fr3_finger_joint1: {open: 0.039, closed: 0, binary: true, hysteresis: 0.2, min_dwell_s: 1.0}

actions:
  joint_single: &all
    [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7, fr3_finger_joint1]

outputs:
  - type: JointTrajectory
    topic: fr3_arm_controller/joint_trajectory
    joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
    horizon_s: 0.04  # two commands, so that a late one doesn't make the arm stutter
  - type: GripperCommand
    topic: franka_gripper/gripper_action
    joints: [fr3_finger_joint1]
    max_effort: 20  # N

teleop:
  inputs:  # Check: the leader must use the robot's joint names, zeros and directions.
    - {type: JointState, topic: teleop/joint_states, joints: *all}
