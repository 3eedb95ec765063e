"""Plain-torch twins. They define what each kernel computes, and they are the kernels on a CPU."""
