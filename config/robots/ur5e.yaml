# UR5e (ur_robot_driver) by its trajectory controller, with a Robotiq 2F-85 (ros2_robotiq_gripper).
# Follows the drivers' sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
joint_states: [joint_states]

# Check: narrow the ranges to your cell. Nothing here knows of the table or of cables.
# If you raise a speed, set max_lead below 0.2 rad, the error at which the controller aborts.
joints:
  shoulder_pan_joint: &joint {unit: rad, min: -6.28, max: 6.28, max_velocity: 0.75}
  shoulder_lift_joint: *joint
  elbow_joint: {unit: rad, min: -3.14, max: 3.14, max_velocity: 0.75}
  wrist_1_joint: *joint
  wrist_2_joint: *joint
  wrist_3_joint: *joint
grippers:  # Check: your gripper. This one's angle rises as it closes.
  robotiq_85_left_knuckle_joint: {open: 0, closed: 0.7929}

actions:
  joint_single:
    [shoulder_pan_joint, shoulder_lift_joint, elbow_joint, wrist_1_joint, wrist_2_joint, wrist_3_joint, null,
     robotiq_85_left_knuckle_joint]

outputs:
  - type: JointTrajectory
    topic: scaled_joint_trajectory_controller/joint_trajectory  # Check: newer drivers drop `scaled_`.
    joints: &arm [shoulder_pan_joint, shoulder_lift_joint, elbow_joint, wrist_1_joint, wrist_2_joint, wrist_3_joint]
    horizon_s: 0.04  # two commands, so that a late one doesn't make the arm stutter
  - type: ParallelGripperCommand  # Check: GripperCommand on Humble.
    topic: robotiq_gripper_controller/gripper_cmd
    joints: [robotiq_85_left_knuckle_joint]
    max_effort: 40

teleop:
  inputs:  # Check: the leader must use the robot's joint names, zeros and directions.
    - {type: JointState, topic: teleop/joint_states, joints: *arm}
    - {type: JointState, topic: teleop/gripper, joints: [robotiq_85_left_knuckle_joint]}
