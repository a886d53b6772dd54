# A parameter file to copy: ros2 launch flower_vla_ros policy.launch.py params_file:=policy.yaml
# docs/node.md lists every parameter. Launch arguments win over this file.
# `/**` matches every node. For one robot of several, write its node's full name, such as /left/flower_vla.
/**:
  ros__parameters:
    robot: ur5e
    checkpoint: runs/my_policy
    instruction: pick up the red cube
    mode: auto
    inference_timeout_s: 30.0
    autostart: false
    dry_run: true
