#include "worker/local_steps.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/system.h"
#include "worker/sized_struct.h"

/* ---- Rounds ---- */

/* In lockstep the outer step is the plain mean. */
static tw_status choose_options(tw_client *client, tw_error *err)
{
    const tw_declaration *declared = &client->worker.declared;
    tw_step_request *round = &client->ahead;
    TW_TRY(tw_step_keep_options(round, declared->options, declared->group_count, err));
    if (!tw_schedule_is_lockstep(&client->schedule, declared->config))
        return TW_OK;
    const tw_optimizer *outer = declared->config->optimizer;
    const char *mean = strcmp(outer->name, "sgd") == 0 ? "sgd:lr=1" : "outer:momentum=0";
    for (size_t group = 0; group < declared->group_count; group++)
        TW_TRY(tw_optimizer_parse(mean, &outer, round->options[group], err));
    return TW_OK;
}

static tw_status start_round(tw_client *client, tw_error *err)
{
    tw_worker *worker = &client->worker;
    const tw_config *config = &worker->config;
    tw_schedule *schedule = &client->schedule;
    tw_step_request *round = &client->ahead;
    bool on_quorum = tw_schedule_is_automatic(schedule, config);
    uint64_t steps = tw_schedule_start_round(schedule, config);
    client->stats.interval = (uint32_t)tw_min(steps, UINT32_MAX);
    round->request = (tw_request){
        .kind = TW_REQUEST_STEP,
        .handover = &round->handover,
        .grad_scale = 1,
        .on_quorum = on_quorum,
        .fragment_count = tw_fragment_count(config),
        .work = (float)((double)tw_max(steps, 1) * config->site.weight),
        .grace_ms = tw_schedule_grace_ms(schedule),
    };
    TW_TRY(choose_options(client, err));
    worker->site_step = schedule->place.step;
    TW_TRY(tw_site_take_fragment(worker->site, schedule->fragment, tw_fragment_count(config),
                                 &round->handover, err));
    return tw_client_launch(client, &round->request, err);
}

static tw_status reset(tw_client *client, uint8_t *changed, tw_error *err)
{
    tw_worker *worker = &client->worker;
    worker->site->was_refused = false;
    tw_compressor_reset(&worker->compressor);
    memset(client->schedule.place.unsent, 0, sizeof client->schedule.place.unsent);
    return tw_site_take_shared(worker->site, changed, err);
}

/* Waits for the round in flight, and brings the live weights up to date with the job's. */
static tw_status correct(tw_client *client, uint8_t *changed, tw_error *err)
{
    tw_site *site = client->worker.site;
    TW_TRY(tw_client_land(client, err));
    TW_TRY(tw_client_settle(client, false, err));
    client->schedule.job_step = client->worker.replica->step;
    client->schedule.place.awaits_correction = false;
    if (!site->was_refused)
        return tw_site_correct(site, changed, err);
    tw_log(TW_LOG_WARNING, "site %u has weights that are not finite, and is reset to the job's",
           tw_site_of(client->worker.config.rank));
    client->stats.resets++;
    return reset(client, changed, err);
}

/* For a site that the others wait for: if the round went on without it, it takes the next. */
static tw_status finish_round(tw_client *client, uint8_t *changed, tw_error *err)
{
    TW_TRY(correct(client, changed, err));
    while (!client->worker.site->took_part) {
        TW_TRY(start_round(client, err));
        TW_TRY(correct(client, changed, err));
    }
    return TW_OK;
}

static tw_status exchange(tw_client *client, uint8_t *changed, tw_error *err)
{
    const tw_config *config = &client->worker.config;
    tw_schedule *schedule = &client->schedule;
    uint64_t since_us = tw_now_us();
    if (tw_schedule_is_automatic(schedule, config)) {
        TW_TRY(correct(client, changed, err));
        if (!tw_schedule_sends(schedule, config, 0, since_us))
            return TW_OK;
        TW_TRY(start_round(client, err));
        tw_schedule_note_exchange(schedule, since_us, tw_now_us());
        return TW_OK;
    }
    bool sends = tw_schedule_sends(schedule, config, 0, since_us);
    TW_TRY(schedule->place.awaits_correction ? finish_round(client, changed, err)
                                             : correct(client, changed, err));
    if (!sends)
        return TW_OK;
    bool lockstep = tw_schedule_is_lockstep(schedule, config);
    TW_TRY(start_round(client, err));
    if (lockstep || tw_schedule_corrects(schedule, config, 0))
        TW_TRY(finish_round(client, changed, err));
    schedule->last_step_us = tw_now_us();
    return TW_OK;
}

/* ---- Joining and flushing ---- */

static tw_status leave_on(tw_client *client, tw_status status, tw_error *err)
{
    return tw_engine_failure(client->engine) && status != TW_OK
               ? tw_client_check_in_job(client, err)
               : tw_client_leave_on(client, status, err);
}

static tw_status join(tw_client *client, tw_error *err)
{
    tw_worker *worker = &client->worker;
    bool is_first = !worker->replica;
    if (is_first)
        TW_TRY(tw_site_allocate(worker->site, &worker->declared, err));
    TW_TRY(tw_client_settle(client, false, err));
    TW_TRY(tw_declaration_check_complete(&worker->declared, worker->replica, err));
    if (is_first)
        client->schedule.place.step = worker->site_step;
    client->schedule.job_step = worker->replica->step;
    client->schedule.place.awaits_correction = false;
    client->has_joined = true;
    client->has_stepped = false;
    return reset(client, NULL, err);
}

tw_status tw_site_join(tw_client *client, tw_error *err)
{
    TW_TRY(tw_client_check_in_job(client, err));
    return leave_on(client, join(client, err), err);
}

static bool has_unsent(const tw_client *client)
{
    for (uint32_t i = 0; i < tw_fragment_count(&client->worker.config); i++)
        if (client->schedule.place.unsent[i] > 0)
            return true;
    return false;
}

/* Fragment by fragment, as the others send them: the whole model at once would be averaged with
 * nobody's, and so count for more than its share. */
static tw_status flush(tw_client *client, tw_error *err)
{
    TW_TRY(correct(client, NULL, err));
    while (has_unsent(client)) {
        TW_TRY(start_round(client, err));
        TW_TRY(correct(client, NULL, err));
    }
    client->has_stepped = false;
    return tw_site_take_shared(client->worker.site, NULL, err);
}

tw_status tw_site_flush(tw_client *client, tw_error *err)
{
    return client->has_stepped ? leave_on(client, flush(client, err), err) : TW_OK;
}

/* ---- A step ---- */

static bool is_time(const tw_client *client, uint64_t ahead)
{
    const tw_config *config = &client->worker.config;
    return tw_schedule_corrects(&client->schedule, config, ahead) ||
           tw_schedule_sends(&client->schedule, config, ahead, tw_now_us());
}

static tw_status check_site(const tw_client *client, tw_error *err)
{
    TW_TRY(tw_client_check(client, err));
    if (!client->worker.site)
        return tw_fail(err, TW_INVALID, "this client is no site: set tw_options.local_steps");
    if (!client->has_joined)
        return tw_fail(err, TW_INVALID, "this site is not part of a job yet: join first");
    return TW_OK;
}

bool tw_client_local_step_is_due(const tw_client *client)
{
    return check_site(client, NULL) == TW_OK && is_time(client, 1) &&
           (!tw_schedule_is_automatic(&client->schedule, &client->worker.config) ||
            tw_engine_is_at_rest(client->engine));
}

static tw_status run_exchange(tw_client *client, const void *arguments, tw_error *err)
{
    TW_TRY(tw_client_check_in_job(client, err));
    return leave_on(client, exchange(client, ((const tw_local_step *)arguments)->changed, err),
                    err);
}

tw_status tw_client_local_step(tw_client *client, const tw_local_step *step, tw_error *err)
{
    tw_local_step own = {0};
    TW_TRY(check_site(client, err));
    if (step)
        TW_TRY(tw_struct_read(&own, sizeof own, step, "tw_local_step", err));
    if (own.reserved)
        return tw_fail(err, TW_INVALID, "tw_local_step.reserved must be zero");
    const tw_site *site = client->worker.site;
    if (own.changed)
        memset(own.changed, 0, site->count);

    tw_schedule_count_step(&client->schedule, tw_now_us());
    client->has_stepped = true;
    client->stats.step = client->schedule.place.step;
    client->stats.steps_taken++;
    client->stats.uncompressed_bytes += site->parameter_bytes;
    tw_engine_note_training(client->engine);
    if (own.hold || !is_time(client, 0) ||
        (tw_schedule_is_automatic(&client->schedule, &client->worker.config) &&
         !tw_engine_keep_at_rest(client->engine)))
        return TW_OK;
    return tw_client_run(client, run_exchange, &own, err);
}
