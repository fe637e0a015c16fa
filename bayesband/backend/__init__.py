"""What every part stands on: routines, the programs that launch them, and random streams."""
