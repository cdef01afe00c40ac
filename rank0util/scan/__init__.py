"""What `atoms` and `arrays` share: file checks and compiled kernels."""
