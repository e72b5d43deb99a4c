"""Reads NVFP4 checkpoints, and refuses by name what the layers cannot compute.

files.py finds the tensors, config.py reads what describes them, and tensors.py validates them.
Single layers and whole models all go through those three. gates.py tells a layer's gate from the
config, merged.py reads a layer with several factors, and fp8.py decodes the layers of mixed
checkpoints. Each refusal is a ValueError.
"""
