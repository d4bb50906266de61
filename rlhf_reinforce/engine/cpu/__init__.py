"""What is particular to CPUs."""
