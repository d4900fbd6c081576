"""Finds the packages under both roots. All other settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["rlkit", "rlkit.*"]) + find_packages("envs"),
    package_dir={"rlkit": "rlkit", "rlkit_envs": "envs/rlkit_envs"},
    package_data={"": ["py.typed"], "rlkit": ["presets/*/*.toml"]},
)
