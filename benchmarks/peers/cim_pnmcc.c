/* CIM-PNMCC as one would write it in C. x has taps - 1 zeros in front; w starts at zero and is
   kept oldest tap first, so that every loop runs forwards and vectorises. */
#include <math.h>
#include <stdlib.h>

void cim_pnmcc(const double *restrict x, const double *restrict d, double *restrict y,
               long samples, long taps, double step, double width, double attraction,
               double attraction_width, double eps) {
    double *restrict w = calloc(taps, sizeof *w), *restrict k = malloc(taps * sizeof *k);
    const double share = attraction / (taps * pow(attraction_width, 3) * sqrt(2 * M_PI));
    const double narrow = -0.5 / (attraction_width * attraction_width);
    for (long n = 0; n < samples; n++) {
        const double *u = x + n;
        double output = 0, peak = 0.01, total = 0, energy = 0;
        for (long i = 0; i < taps; i++) {
            output += w[i] * u[i];
            peak = fmax(peak, fabs(w[i]));
        }
        for (long i = 0; i < taps; i++) {
            k[i] = fmax(5.0 / taps * peak, fabs(w[i]));
            total += k[i];
            energy += k[i] * u[i] * u[i];
        }
        const double e = d[n] - (y[n] = output);
        const double push = step * e * exp(-e * e / (2 * width * width)) / (energy + eps * total);
        for (long i = 0; i < taps; i++)
            w[i] += push * k[i] * u[i] - share * w[i] * exp(narrow * w[i] * w[i]);
    }
    free(w);
    free(k);
}
