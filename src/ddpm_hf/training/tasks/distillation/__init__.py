"""Teaching a student to make a teacher's pictures in a few steps."""
