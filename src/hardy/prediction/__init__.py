"""`Trainer.predict`."""
