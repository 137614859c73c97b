"""Typed settings and the files they come from. OmegaConf stays at this edge."""
