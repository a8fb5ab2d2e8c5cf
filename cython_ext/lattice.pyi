# Its one function is for other Cython modules.
