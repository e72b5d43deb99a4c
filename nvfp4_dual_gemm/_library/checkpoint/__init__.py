"""Reads NVFP4 checkpoints, and refuses by name what the layers cannot compute.

files.py finds a layer's tensors, config.py reads what describes them, and tensors.py validates
them. Every way of loading a layer goes through tensors.py. Each refusal is a ValueError.
"""
