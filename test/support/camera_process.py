"""A camera driver: `python -m support.camera_process TOPIC [best_effort]`. After SIGUSR1 it repeats its last stamp."""

import itertools
import signal
import sys
import threading
import time

import numpy as np
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from support.robots import with_noise
from support.ros import image_message

from flower_vla_ros.ros.runtime import ros_context

if __name__ == "__main__":
    frozen = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: frozen.set())
    with ros_context():
        node = Node("camera")
        publisher = node.create_publisher(Image, sys.argv[1], qos_profile_sensor_data if sys.argv[2:] else 2)
        grey, random = np.full((480, 640, 3), 128, np.uint8), np.random.default_rng(0)
        frames = itertools.cycle([image_message(with_noise(grey, random)) for _ in range(29)])
        while True:
            if not frozen.is_set():
                message = next(frames)
                message.header.stamp = node.get_clock().now().to_msg()
            publisher.publish(message)
            time.sleep(1 / 30)
