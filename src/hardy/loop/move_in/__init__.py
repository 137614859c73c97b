"""`resume_from` with a file that Lightning or a plain PyTorch script has saved."""
