/* worker/declaration.h: the tensors and options that the caller has given, and their tie to the
 * job's. */
#pragma once
#include "worker/worker.h"

tw_status tw_declare_tensor(tw_client *client, const tw_tensor *tensor, tw_error *err);

/* Makes sure that the group has options. */
tw_status tw_declare_group(tw_client *client, uint32_t group, tw_error *err);

void tw_declaration_free(tw_declaration *declared);

/* A view, valid until the next tensor is declared. */
tw_pb_description tw_declared_description(const tw_client *client);

/* Checks the tensors that both the caller and the replica have, and ties those to each other. */
tw_status tw_declared_bind(tw_client *client, tw_error *err);

/* Refuses if the job has a tensor that the caller has not declared. */
tw_status tw_declared_check_complete(const tw_client *client, tw_error *err);
