"""What every job needs of its machine: devices, processes, seeds, files, options and progress."""
