"""The trainer: one loop, the tasks that it optimises, and the callbacks that keep its records."""
