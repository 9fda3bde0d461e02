// What the manual's C snippets take from the reader's program, or from an earlier snippet.
#include <fusejit/fusejit.h>

static void check(fusejit_status status);

extern fusejit_engine* engine;
extern const fusejit_op* op;
extern fusejit_call* norm;
extern fusejit_kernel* kernel;
extern fusejit_tensor x, weight, out;
extern void *pointer, *stream;
extern int64_t rows;
extern float factor;
