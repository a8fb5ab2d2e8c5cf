# Only other Cython modules call it.
