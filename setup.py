"""setup.cfg describes the package. This adds the one thing that its markers cannot tell."""

import platform
import sys
from configparser import ConfigParser

from setuptools import setup

config = ConfigParser()
config.read("setup.cfg")
requirements = config["options"]["install_requires"]
# 32-bit Raspberry Pi OS boots a 64-bit kernel where it can, and markers then see "aarch64".
if sys.maxsize < 2**32:
    requirements = requirements.replace("armv7l", platform.machine())
setup(install_requires=requirements.strip().splitlines())
