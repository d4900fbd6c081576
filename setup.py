"""Finds the packages under both roots. All other settings are in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

setup(
    packages=find_namespace_packages(include=["rlkit", "rlkit.*"]) + find_packages("envs"),
    package_dir={"rlkit": "rlkit", "rlkit_envs": "envs/rlkit_envs"},
    package_data={"": ["py.typed", "*.toml"]},
)
