"""Package discovery. pyproject.toml cannot combine it with a package outside its parent."""

from setuptools import find_namespace_packages, find_packages, setup

setup(
    packages=[
        *find_packages(include=["clipgap*", "proca_seg*"]),
        "clipgap.configs",
        *(f"clipgap.configs.{name}" for name in find_namespace_packages("configs")),
    ],
    package_dir={"clipgap.configs": "configs"},
    package_data={"": ["*.yaml", "templates/*.html"]},
)
