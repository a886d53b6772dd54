# The Franka Panda of Isaac Sim's ROS 2 joint control sample. Needs use_sim_time:=true.
# Follows Isaac Sim's documentation; run only against a stand-in. Copy it, and see docs/isaac.md.
version: 1
command_rate_hz: 60  # one command for each frame of the simulation

cameras:  # Check: every topic is whatever the scene's action graph calls it.
  primary: rgb
  wrist: wrist/rgb
joint_states: [joint_states]  # isaac_joint_states in the MoveIt sample

joints:  # The sample publishes no robot_description.
  panda_joint1: {unit: rad, min: -2.8973, max: 2.8973, max_velocity: 1.5}
  panda_joint2: {unit: rad, min: -1.7628, max: 1.7628, max_velocity: 1.5}
  panda_joint3: {unit: rad, min: -2.8973, max: 2.8973, max_velocity: 1.5}
  panda_joint4: {unit: rad, min: -3.0718, max: -0.0698, max_velocity: 1.5}
  panda_joint5: {unit: rad, min: -2.8973, max: 2.8973, max_velocity: 2}
  panda_joint6: {unit: rad, min: -0.0175, max: 3.7525, max_velocity: 2}
  panda_joint7: {unit: rad, min: -2.8973, max: 2.8973, max_velocity: 2}
grippers:
  panda_finger_joint1: {open: 0.04, closed: 0, mimics: [panda_finger_joint2]}

actions:
  joint_single: &all
    [panda_joint1, panda_joint2, panda_joint3, panda_joint4, panda_joint5, panda_joint6, panda_joint7,
     panda_finger_joint1]

outputs:
  - type: JointState
    topic: joint_command  # isaac_joint_commands in the MoveIt sample
    joints:
      [panda_joint1, panda_joint2, panda_joint3, panda_joint4, panda_joint5, panda_joint6, panda_joint7,
       panda_finger_joint1, panda_finger_joint2]

teleop:
  inputs:
    - {type: JointState, topic: teleop/joint_states, joints: *all}

safety:
  blend_s: 0.5
