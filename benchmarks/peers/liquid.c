/* liquid-dsp trains one sample at a time; these loops keep Python out of its timing. */
#include <complex.h>
#include <stdlib.h>

#include <liquid/liquid.h>

#define TRAIN(name, type, number)                                                             \
    void name(number *x, number *d, number *y, long samples, long taps, double setting) {    \
        number *zeros = calloc(taps, sizeof *zeros);                                          \
        type q = type##_create(zeros, taps);                                                  \
        type##_set_bw(q, setting);                                                            \
        for (long n = 0; n < samples; n++) {                                                  \
            type##_push(q, x[n]);                                                             \
            type##_execute(q, y + n);                                                         \
            type##_step(q, d[n], y[n]);                                                       \
        }                                                                                     \
        type##_destroy(q);                                                                    \
        free(zeros);                                                                          \
    }

TRAIN(complex_nlms, eqlms_cccf, float complex)
TRAIN(real_rls, eqrls_rrrf, float)
