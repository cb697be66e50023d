"""An `ExportedProgram` as a source model, for the compilers that start from one."""
