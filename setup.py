"""Packaging. `megatron_npu/core` and `megatron_npu/legacy` are links to the top-level folders."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="megatron-npu",
    version="0.1.0",
    description="Train unmodified Megatron on Huawei Ascend NPUs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["megatron_npu", "megatron_npu.*"]),
    package_data={
        "megatron_npu": ["py.typed"],
        "megatron_npu.emulator": ["csrc/*", "site/*.py"],
        "megatron_npu.hosts": ["site/**/*.py"],
    },
    install_requires=[
        "torch>=2.6",
        "megatron-core>=0.12",
        "einops",  # Megatron imports it without declaring it
        "filelock",
        "numpy",
        "packaging",
        "psutil",  # likewise, to save a checkpoint
        "pyyaml",
        "tqdm",
        "typing_extensions>=4.4",
    ],
    extras_require={
        "hf": ["ijson>=3.1", "jinja2", "pyarrow", "safetensors", "transformers>=4.51", "xopen>=2"],
        "npu": ["torch-npu"],
        "plot": ["matplotlib>=3.6"],
    },
    entry_points={"console_scripts": ["megatron-npu = megatron_npu.cli.main:main"]},
)
