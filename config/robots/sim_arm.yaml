# The simulator's seven-joint arm: flower-vla sim --task arm-pick
# Position and velocity limits come from robot_description.
version: 1

cameras:
  primary: primary_camera/image_raw
  wrist: wrist_camera/image_raw
joint_states: [joint_states]

joints:
  joint1: &joint {unit: rad, max_acceleration: 20}
  joint2: *joint
  joint3: *joint
  joint4: *joint
  joint5: *joint
  joint6: *joint
  joint7: *joint
grippers:
  gripper: {open: 0.06, closed: 0, stroke_s: 0.1}
end_effector:
  frame: base_link
  pose_topic: eef_pose
  workspace: {min: [0.15, -0.4, 0.015], max: [0.65, 0.4, 0.45]}
  linear: {max_velocity: 0.5, max_acceleration: 5}
  angular: {max_velocity: 1.5, max_acceleration: 15}

actions:
  joint_single: [joint1, joint2, joint3, joint4, joint5, joint6, joint7, gripper]
  eef_delta: [eef.x, eef.y, eef.z, eef.rx, eef.ry, eef.rz, gripper]

outputs:
  - type: JointTrajectory
    topic: arm_controller/joint_trajectory
    joints: [joint1, joint2, joint3, joint4, joint5, joint6, joint7]
  - type: JointTrajectory
    topic: gripper_controller/joint_trajectory
    joints: [gripper]
  - type: TwistStamped
    topic: eef_controller/twist
    drives: end_effector
    controller_timeout_s: 0.25

teleop:
  inputs:
    - {type: TwistStamped, topic: teleop/twist, drives: end_effector}
    - {type: JointState, topic: teleop/gripper, joints: [gripper]}

safety:
  blend_s: 0.2
  max_input_age_s: 1.0  # a simulator on a busy computer stalls now and then
