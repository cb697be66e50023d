# The package overrides this setting when it is given as a flag.
set(LLAMA_BUILD_COMMON OFF)
