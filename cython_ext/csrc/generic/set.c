// The portable reference. It runs anywhere, slowly, and the other sets are checked against it.
#define LANES 4
#define TARGET
#define REFERENCE
#include "scalar.h"

#include "floats.h"
#include "formats.h"

static bool supported(void) { return true; }

static const float_kernels generic_floats = FLOAT_KERNELS(NULL);
const isa dg_generic = {"generic", supported, LANES, formats, &generic_floats, &byte_keys};
