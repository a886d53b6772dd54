# WidowX-250 6-DoF (interbotix_xsarm_ros_control) by FZI's Cartesian motion controller, for Bridge checkpoints.
# Follows the drivers' sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
joint_states: [wx250s/joint_states]
description_topic: wx250s/robot_description

joints:  # Only measured.
  waist: &joint {unit: rad}
  shoulder: *joint
  elbow: *joint
  forearm_roll: *joint
  wrist_angle: *joint
  wrist_rotate: *joint
grippers:
  left_finger: {open: 0.037, closed: 0.015, stroke_s: 0.4}
end_effector:
  # Check: the controller's robot_base_link and end_effector_link. With another tip the arm jumps.
  frame: wx250s/base_link
  tip_link: wx250s/ee_gripper_link
  workspace: {min: [0.1, -0.25, 0.01], max: [0.45, 0.25, 0.35]}  # Check: your table.
  linear: {max_velocity: 0.2}
  angular: {max_velocity: 1.0}

actions:
  eef_delta: [eef.x, eef.y, eef.z, eef.rx, eef.ry, eef.rz, left_finger]

outputs:
  - {type: PoseStamped, topic: wx250s/cartesian_motion_controller/target_frame}
  - {type: JointTrajectory, topic: wx250s/gripper_controller/joint_trajectory, joints: [left_finger]}

teleop:
  inputs:
    - {type: Twist, topic: teleop/twist, drives: end_effector}  # m/s and rad/s in the frame above
    - {type: JointState, topic: teleop/gripper, joints: [left_finger]}
