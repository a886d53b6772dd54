"""Where the shipped files are, and the environment variables that ROS processes need before they start."""

import os
from pathlib import Path

CONFIG = Path(__file__).parents[1] / "config"
DDS_PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")


def isolated_environment() -> dict[str, str]:
    """Variables that keep ROS on loopback and out of the user's domain, so that a demo or a test can't reach a
    robot."""
    # Domains above 101 would use the kernel's ephemeral ports.
    domains = [str(domain) for domain in range(43, 102) if str(domain) != os.environ.get("ROS_DOMAIN_ID")]
    humble = {"ROS_LOCALHOST_ONLY": "1"} if os.environ.get("ROS_DISTRO") == "humble" else {}
    return {
        "ROS_DOMAIN_ID": domains[os.getpid() % len(domains)],
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
        "GZ_IP": "127.0.0.1",
        **dict.fromkeys(DDS_PROFILE_VARIABLES, ""),  # A user's profile may name other hosts.
        **humble,
    }
