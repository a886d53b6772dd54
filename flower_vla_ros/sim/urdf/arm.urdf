<?xml version="1.0"?>
<!-- A seven-joint arm with a parallel gripper, facing a camera on a post.
     Only the fingers collide. A camera frame looks along its x axis, with z up, as in Gazebo. -->
<robot name="flower_arm">
  <mujoco><compiler discardvisual="false" fusestatic="false"/></mujoco>
  <material name="shell"><color rgba="0.92 0.92 0.93 1"/></material>
  <material name="dark"><color rgba="0.17 0.18 0.2 1"/></material>
  <material name="accent"><color rgba="0.5 0.56 0.62 1"/></material>
  <link name="base_link">
    <inertial><origin xyz="0 0 0.05"/><mass value="5"/><inertia ixx="0.03" iyy="0.03" izz="0.03" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.01"/><geometry><cylinder radius="0.085" length="0.02"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.06"/><geometry><cylinder radius="0.06" length="0.08"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0.87 0 0.24"/><geometry><box size="0.016 0.016 0.48"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0.87 0 0.495"/><geometry><box size="0.03 0.09 0.03"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="primary_camera_mount" type="fixed">
    <parent link="base_link"/><child link="primary_camera"/><origin xyz="0.84 0 0.48" rpy="0 0.82 3.1416"/>
  </joint>
  <link name="primary_camera"/>
  <joint name="joint1" type="revolute">
    <parent link="base_link"/><child link="shoulder_link"/><origin xyz="0 0 0.1"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="150"/>
  </joint>
  <link name="shoulder_link">
    <inertial><origin xyz="0 0 0.06"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.06"/><geometry><cylinder radius="0.048" length="0.12"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint2" type="revolute">
    <parent link="shoulder_link"/><child link="upper_arm_link"/><origin xyz="0 0 0.12"/>
    <axis xyz="0 1 0"/><limit lower="-1.7" upper="1.7" velocity="2.0" effort="150"/>
  </joint>
  <link name="upper_arm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="1.5"/><inertia ixx="0.012" iyy="0.012" izz="0.012" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.052" length="0.115"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.038" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint3" type="revolute">
    <parent link="upper_arm_link"/><child link="elbow_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="150"/>
  </joint>
  <link name="elbow_link">
    <inertial><origin xyz="0 0 0.09"/><mass value="1"/><inertia ixx="0.008" iyy="0.008" izz="0.008" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><cylinder radius="0.041" length="0.016"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0 0 0.09"/><geometry><cylinder radius="0.036" length="0.18"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint4" type="revolute">
    <parent link="elbow_link"/><child link="forearm_link"/><origin xyz="0 0 0.18"/>
    <axis xyz="0 1 0"/><limit lower="0.05" upper="2.75" velocity="2.0" effort="100"/>
  </joint>
  <link name="forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="1"/><inertia ixx="0.008" iyy="0.008" izz="0.008" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.045" length="0.1"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.032" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint5" type="revolute">
    <parent link="forearm_link"/><child link="lower_forearm_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="lower_forearm_link">
    <inertial><origin xyz="0 0 0.08"/><mass value="0.7"/><inertia ixx="0.0056" iyy="0.0056" izz="0.0056" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0"/><geometry><cylinder radius="0.035" length="0.016"/></geometry><material name="accent"/></visual>
    <visual><origin xyz="0 0 0.08"/><geometry><cylinder radius="0.029" length="0.16"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint6" type="revolute">
    <parent link="lower_forearm_link"/><child link="wrist_link"/><origin xyz="0 0 0.16"/>
    <axis xyz="0 1 0"/><limit lower="-2.1" upper="2.1" velocity="2.0" effort="50"/>
  </joint>
  <link name="wrist_link">
    <inertial><origin xyz="0 0 0.02"/><mass value="0.4"/><inertia ixx="0.0032" iyy="0.0032" izz="0.0032" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0" rpy="1.5708 0 0"/><geometry><cylinder radius="0.036" length="0.08"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.025"/><geometry><cylinder radius="0.026" length="0.05"/></geometry><material name="shell"/></visual>
  </link>
  <joint name="joint7" type="revolute">
    <parent link="wrist_link"/><child link="hand"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 0 1"/><limit lower="-2.6" upper="2.6" velocity="2.0" effort="50"/>
  </joint>
  <link name="hand">
    <inertial><origin xyz="0 0 0.04"/><mass value="0.4"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0 0.0075"/><geometry><cylinder radius="0.028" length="0.045"/></geometry><material name="dark"/></visual>
    <visual><origin xyz="0 0 0.045"/><geometry><box size="0.05 0.16 0.03"/></geometry><material name="shell"/></visual>
    <visual><origin xyz="-0.05 0 0.028"/><geometry><box size="0.05 0.036 0.016"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="gripper" type="prismatic">
    <parent link="hand"/><child link="left_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/>
  </joint>
  <link name="left_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="gripper_mirror" type="prismatic">
    <parent link="hand"/><child link="right_finger"/><origin xyz="0 0 0.06"/>
    <axis xyz="0 -1 0"/><limit lower="0" upper="0.06" velocity="0.2" effort="20"/><mimic joint="gripper"/>
  </joint>
  <link name="right_finger">
    <inertial><origin xyz="0 0 0.046"/><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 -0.007 0.046"/><geometry><box size="0.05 0.014 0.092"/></geometry></collision>
  </link>
  <joint name="tool_mount" type="fixed">
    <parent link="hand"/><child link="tool"/><origin xyz="0 0 0.14"/>
  </joint>
  <link name="tool"/>
  <joint name="wrist_camera_mount" type="fixed">
    <parent link="hand"/><child link="wrist_camera"/><origin xyz="-0.07 0 0.04" rpy="0 -1.3708 0"/>
  </joint>
  <link name="wrist_camera"/>
</robot>
