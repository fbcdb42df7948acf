"""The fixed-window sampler, and the stereo volume that shares its kernels."""
