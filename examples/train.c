/* Fits a linear map on several workers, each with samples of its own.
 *   cc train.c $(pkg-config --cflags --libs thinwire) -o train
 *   thinwire run --workers 2 -- ./train */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <thinwire.h>

enum { SIZE = 128, BATCH = 32, STEPS = 300 };
static float weights[SIZE][SIZE], grads[SIZE][SIZE];

/* Fills `grads` and returns the mean squared error. The map to learn reverses its input. */
static float differentiate(void)
{
    float loss = 0, x[SIZE];
    memset(grads, 0, sizeof grads);
    for (int sample = 0; sample < BATCH; sample++) {
        for (int j = 0; j < SIZE; j++)
            x[j] = rand() % 2 ? 1.0F : -1.0F;
        for (int i = 0; i < SIZE; i++) {
            float miss = -x[SIZE - 1 - i];
            for (int j = 0; j < SIZE; j++)
                miss += weights[i][j] * x[j];
            for (int j = 0; j < SIZE; j++)
                grads[i][j] += 2 * miss * x[j] / (BATCH * SIZE);
            loss += miss * miss / (BATCH * SIZE);
        }
    }
    return loss;
}

static tw_error err;

static void check(tw_status status)
{
    if (status != TW_OK) {
        fprintf(stderr, "train: %s\n", err.message);
        exit(1);
    }
}

int main(void)
{
    /* The servers, the rank and the number of workers come from the launcher. */
    tw_options options = {.size = sizeof options, .optimizer = "adamw:lr=0.01"};
    tw_client *client;
    check(tw_client_create(&options, &client, &err));

    tw_tensor tensor = {.size = sizeof tensor,
                        .name = "weights",
                        .data = weights,
                        .shape = (uint64_t[]){SIZE, SIZE},
                        .dim_count = 2,
                        .dtype = TW_F32};
    check(tw_tensor_add(client, &tensor, &err));
    check(tw_client_join(client, &err));

    tw_stats stats = {.size = sizeof stats};
    tw_client_stats(client, &stats);
    srand(1 + stats.rank);

    tw_step step = {.size = sizeof step, .grads = (void *[]){grads}, .grad_count = 1};
    while (stats.step < STEPS) {
        float loss = differentiate();
        check(tw_client_step(client, &step, &err)); /* averages, and updates `weights` */
        tw_client_stats(client, &stats);
        if (stats.rank == 0 && stats.step % 50 == 0)
            printf("step %d: loss %.5f\n", (int)stats.step, loss);
    }
    check(tw_client_finish(client, &err));
    tw_client_destroy(client);
    return 0;
}
