<?xml version="1.0"?>
<!-- Two six-joint arms with parallel grippers on a mobile base, which the simulator moves in the plane.
     Only the fingers collide. A camera frame looks along its x axis, with z up, as in Gazebo. -->
<robot name="flower_bimanual">
  <mujoco><compiler discardvisual="false" fusestatic="false"/></mujoco>
  <material name="shell"><color rgba="0.92 0.92 0.93 1"/></material>
  <material name="dark"><color rgba="0.17 0.18 0.2 1"/></material>
  <material name="accent"><color rgba="0.5 0.56 0.62 1"/></material>
  <link name="base_link">
    <inertial><origin xyz="0 0 0.2"/><mass value="40"/><inertia ixx="2" iyy="2" izz="2" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="-0.04 0 0.14"/><geometry><box size="0.46 0.46 0.16"/></geometry><material name="shell"/></visual>
    <visual><origin xyz="-0.04 0 0.06"/><geometry><box size="0.48 0.48 0.04"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 -0.255 0.1" rpy="1.5708 0 0"/><geometry><cylinder radius="0.1" length="0.05"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0.255 0.1" rpy="1.5708 0 0"/><geometry><cylinder radius="0.1" length="0.05"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.46"/><geometry><box size="0.14 0.2 0.48"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0.05 0 0.73"/><geometry><box size="0.24 0.62 0.06"/></geometry><material name="shell"/></visual>
    <visual><origin xyz="0.1 -0.24 0.78"/><geometry><cylinder radius="0.06" length="0.04"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0.1 0.24 0.78"/><geometry><cylinder radius="0.06" length="0.04"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0.04 0 1"/><geometry><box size="0.04 0.04 0.5"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0.05 0 1.27"/><geometry><box size="0.07 0.16 0.06"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="primary_camera_mount" type="fixed">
    <parent link="base_link"/><child link="primary_camera"/><origin xyz="0.1 0 1.26" rpy="0 0.68 0"/>
  </joint>
  <link name="primary_camera"/>
  <joint name="left_waist" type="revolute">
    <parent link="base_link"/><child link="left_shoulder_link"/><origin xyz="0.1 0.24 0.8"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="150"/>
  </joint>
  <link name="left_shoulder_link">
    <inertial><origin xyz="0 0 0.06"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.06"/><geometry><cylinder radius="0.048" length="0.12"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_shoulder" type="revolute">
    <parent link="left_shoulder_link"/><child link="left_upper_arm_link"/><origin xyz="0 0 0.12"/>
    <axis xyz="0 1 0"/><limit lower="-1.7" upper="1.7" velocity="2.0" effort="150"/>
  </joint>
  <link name="left_upper_arm_link">
    <inertial><origin xyz="0 0 0.17"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.052" length="0.115"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.17"/><geometry><cylinder radius="0.038" length="0.34"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_elbow" type="revolute">
    <parent link="left_upper_arm_link"/><child link="left_forearm_link"/><origin xyz="0 0 0.34"/>
    <axis xyz="0 1 0"/><limit lower="0.05" upper="2.75" velocity="2.0" effort="100"/>
  </joint>
  <link name="left_forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="1"/><inertia ixx="0.008" iyy="0.008" izz="0.008" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.045" length="0.1"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.032" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_forearm_roll" type="revolute">
    <parent link="left_forearm_link"/><child link="left_lower_forearm_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="left_lower_forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="0.7"/><inertia ixx="0.0056" iyy="0.0056" izz="0.0056" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><cylinder radius="0.035" length="0.016"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.029" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_wrist_angle" type="revolute">
    <parent link="left_lower_forearm_link"/><child link="left_wrist_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 1 0"/><limit lower="-2.1" upper="2.1" velocity="2.0" effort="50"/>
  </joint>
  <link name="left_wrist_link">
    <inertial><origin xyz="0 0 0.02"/><mass value="0.4"/><inertia ixx="0.0032" iyy="0.0032" izz="0.0032" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.036" length="0.08"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.025"/><geometry><cylinder radius="0.026" length="0.05"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_wrist_rotate" type="revolute">
    <parent link="left_wrist_link"/><child link="left_hand"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="left_hand">
    <inertial><origin xyz="0 0 0.04"/><mass value="0.4"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.0075"/><geometry><cylinder radius="0.028" length="0.045"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.045"/><geometry><box size="0.05 0.16 0.03"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="left_gripper" type="prismatic">
    <parent link="left_hand"/><child link="left_left_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/>
  </joint>
  <link name="left_left_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="left_gripper_mirror" type="prismatic">
    <parent link="left_hand"/><child link="left_right_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 -1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/><mimic joint="left_gripper"/>
  </joint>
  <link name="left_right_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="left_tool_mount" type="fixed">
    <parent link="left_hand"/><child link="left_tool"/><origin xyz="0 0 0.14"/>
  </joint>
  <link name="left_tool"/>
  <joint name="right_waist" type="revolute">
    <parent link="base_link"/><child link="right_shoulder_link"/><origin xyz="0.1 -0.24 0.8"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="150"/>
  </joint>
  <link name="right_shoulder_link">
    <inertial><origin xyz="0 0 0.06"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.06"/><geometry><cylinder radius="0.048" length="0.12"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="right_shoulder" type="revolute">
    <parent link="right_shoulder_link"/><child link="right_upper_arm_link"/><origin xyz="0 0 0.12"/>
    <axis xyz="0 1 0"/><limit lower="-1.7" upper="1.7" velocity="2.0" effort="150"/>
  </joint>
  <link name="right_upper_arm_link">
    <inertial><origin xyz="0 0 0.17"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.052" length="0.115"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.17"/><geometry><cylinder radius="0.038" length="0.34"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="right_elbow" type="revolute">
    <parent link="right_upper_arm_link"/><child link="right_forearm_link"/><origin xyz="0 0 0.34"/>
    <axis xyz="0 1 0"/><limit lower="0.05" upper="2.75" velocity="2.0" effort="100"/>
  </joint>
  <link name="right_forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="1"/><inertia ixx="0.008" iyy="0.008" izz="0.008" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.045" length="0.1"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.032" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="right_forearm_roll" type="revolute">
    <parent link="right_forearm_link"/><child link="right_lower_forearm_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="right_lower_forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="0.7"/><inertia ixx="0.0056" iyy="0.0056" izz="0.0056" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><cylinder radius="0.035" length="0.016"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.029" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="right_wrist_angle" type="revolute">
    <parent link="right_lower_forearm_link"/><child link="right_wrist_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 1 0"/><limit lower="-2.1" upper="2.1" velocity="2.0" effort="50"/>
  </joint>
  <link name="right_wrist_link">
    <inertial><origin xyz="0 0 0.02"/><mass value="0.4"/><inertia ixx="0.0032" iyy="0.0032" izz="0.0032" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.036" length="0.08"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.025"/><geometry><cylinder radius="0.026" length="0.05"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="right_wrist_rotate" type="revolute">
    <parent link="right_wrist_link"/><child link="right_hand"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="right_hand">
    <inertial><origin xyz="0 0 0.04"/><mass value="0.4"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.0075"/><geometry><cylinder radius="0.028" length="0.045"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.045"/><geometry><box size="0.05 0.16 0.03"/></geometry><material name="shell"/></visual>
    <visual><origin xyz="-0.05 0 0.028"/><geometry><box size="0.05 0.036 0.016"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="right_gripper" type="prismatic">
    <parent link="right_hand"/><child link="right_left_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/>
  </joint>
  <link name="right_left_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="right_gripper_mirror" type="prismatic">
    <parent link="right_hand"/><child link="right_right_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 -1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/><mimic joint="right_gripper"/>
  </joint>
  <link name="right_right_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="right_tool_mount" type="fixed">
    <parent link="right_hand"/><child link="right_tool"/><origin xyz="0 0 0.14"/>
  </joint>
  <link name="right_tool"/>
  <joint name="wrist_camera_mount" type="fixed">
    <parent link="right_hand"/><child link="wrist_camera"/><origin xyz="-0.07 0 0.04" rpy="0 -1.3708 0"/>
  </joint>
  <link name="wrist_camera"/>
</robot>
