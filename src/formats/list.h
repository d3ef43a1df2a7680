/* The packed formats. Each header ends in its row, which MK_FORMAT(name, scale, values, encode,
 * traits...) expands; so this file has no guard, and is included wherever all are gone through.
 *
 *     scale(strip)         what makes weights of a strip's values
 *     values(strip)        the values of its codes
 *     encode(type, group)  or mk_no_encoder
 *     traits               fields of mk_format_traits, in their order
 */
#include "formats/fp8.h"
#include "formats/gguf_mxfp4.h"
#include "formats/int4.h"
#include "formats/iq4_nl.h"
#include "formats/iq4_xs.h"
#include "formats/mxfp4.h"
#include "formats/nvfp4.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_0.h"
#include "formats/q4_k.h"
#include "formats/q5_0.h"
#include "formats/q5_1.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"
#undef MK_FORMAT
