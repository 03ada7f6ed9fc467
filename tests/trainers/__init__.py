"""Real trainers on the stand-in device, each compared with a run on the CPU."""
