# UR5e (ur_robot_driver) by MoveIt Servo, with a Robotiq 2F-85 (ros2_robotiq_gripper).
# Follows the drivers' sources; not run on hardware. Copy it, and see docs/robots.md.
version: 1

cameras:  # Check: your cameras' topics.
  primary: primary/camera/color/image_raw
  wrist: wrist/camera/color/image_raw
joint_states: [joint_states]

joints:  # Only measured. Servo keeps them within their limits.
  shoulder_pan_joint: &joint {unit: rad}
  shoulder_lift_joint: *joint
  elbow_joint: *joint
  wrist_1_joint: *joint
  wrist_2_joint: *joint
  wrist_3_joint: *joint
grippers:  # Check: your gripper. This one's angle rises as it closes.
  robotiq_85_left_knuckle_joint: {open: 0, closed: 0.7929}
end_effector:
  frame: base_link  # Servo's planning frame. The pendant's `base` is turned by half a turn.
  tip_link: tool0  # The flange, so the box must leave room for the gripper.
  workspace: {min: [0.25, -0.4, 0.2], max: [0.7, 0.4, 0.7]}  # Check: your table.
  # Check: Servo silently caps these at scale.linear and scale.rotational, 0.6 and 0.3 in ur_servo.yaml.
  linear: {max_velocity: 0.25}
  angular: {max_velocity: 0.3}

actions:
  eef_delta: [eef.x, eef.y, eef.z, eef.rx, eef.ry, eef.rz, robotiq_85_left_knuckle_joint]

outputs:
  - type: TwistStamped
    topic: servo_node/delta_twist_cmds
    drives: end_effector
    controller_timeout_s: 0.1  # Servo's incoming_command_timeout
  - type: ParallelGripperCommand  # Check: GripperCommand on Humble.
    topic: robotiq_gripper_controller/gripper_cmd
    joints: [robotiq_85_left_knuckle_joint]
    max_effort: 40

teleop:
  inputs:
    - {type: Twist, topic: teleop/twist, drives: end_effector}  # m/s and rad/s in the frame above
    - {type: JointState, topic: teleop/gripper, joints: [robotiq_85_left_knuckle_joint]}
