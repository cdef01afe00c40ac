"""VASP's trajectories. ASE's readers stop silently at a dialect, and mix in machine-learned steps."""
