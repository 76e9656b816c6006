"""Supplies the fields that pyproject.toml marks dynamic, from settings.ini."""

from configparser import ConfigParser

from setuptools import setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    author=settings["author"],
    license_expression=settings["license"],
    install_requires=settings["requirements"].split(),
    extras_require={"dev": settings["dev_requirements"].split()},
    entry_points={"console_scripts": settings["console_scripts"].split(), "nbdev": ["acd=acd._modidx:d"]},
)
