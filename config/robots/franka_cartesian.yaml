# Franka FR3 with its hand, by CRISP's Cartesian impedance controller.
# Follows the driver's sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
# Not the merged joint_states, which goes on with fresh stamps after the driver has died.
joint_states: [franka/joint_states, franka_gripper/joint_states]

joints:  # Only measured.
  fr3_joint1: &joint {unit: rad}
  fr3_joint2: *joint
  fr3_joint3: *joint
  fr3_joint4: *joint
  fr3_joint5: *joint
  fr3_joint6: *joint
  fr3_joint7: *joint
grippers:
  # Check: default_grasp_epsilon in franka_gripper_node.yaml must be 0.08, or the hand lets go of what it grasps.
  # Half the opening width. The hand aborts a goal beyond its homed width, and is busy for a second with each goal.
  fr3_finger_joint1: {open: 0.039, closed: 0, binary: true, hysteresis: 0.2, min_dwell_s: 1.0}
end_effector:
  # Check: CRISP's pose_broadcaster and its controller must have the same end_effector_frame, or the arm jumps.
  frame: base
  pose_topic: current_pose
  workspace: {min: [0.25, -0.35, 0.02], max: [0.7, 0.35, 0.65]}  # Check: your table.
  linear: {max_velocity: 0.25}
  angular: {max_velocity: 0.75}

actions:
  eef_delta: [eef.x, eef.y, eef.z, eef.rx, eef.ry, eef.rz, fr3_finger_joint1]

outputs:
  - {type: PoseStamped, topic: target_pose}  # CRISP ignores it while it has another publisher, even an idle one.
  - type: GripperCommand
    topic: franka_gripper/gripper_action
    joints: [fr3_finger_joint1]
    max_effort: 20  # N

teleop:
  inputs:
    - {type: Twist, topic: teleop/twist, drives: end_effector}  # m/s and rad/s in the frame above
    - {type: JointState, topic: teleop/gripper, joints: [fr3_finger_joint1]}
