"""AOTInductor, a closed compiler whose kernels are those of Inductor."""
