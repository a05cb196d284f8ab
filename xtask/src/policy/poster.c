/* An ordinary libibverbs program. It WRITEs to itself by each way of posting that its argument covers, checks the bytes,
 * and prints its rate in Mbit/s. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LEN = 16384, INLINE = 64, ROUNDS = 200 };
static char memory[2 * LEN];

#define NEED(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void connect_to_itself(struct ibv_qp *queue) {
    struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE };
    NEED(!ibv_modify_qp(queue, &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    a = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .dest_qp_num = queue->qp_num,
        .ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 1, .hop_limit = 1 } } };
    NEED(!ibv_query_gid(queue->context, 1, 1, &a.ah_attr.grh.dgid));
    NEED(!ibv_modify_qp(queue, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
        | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    a = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS, .timeout = 20, .retry_cnt = 7 };
    NEED(!ibv_modify_qp(queue, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN
        | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Two requests of LEN bytes: one from a single buffer, and one from two. */
static void post_classic(struct ibv_qp *queue, struct ibv_sge *whole, struct ibv_sge *halves, uint32_t key) {
    struct ibv_send_wr *bad, second = { .sg_list = halves, .num_sge = 2, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)memory + LEN, key } }, first = second;
    first.sg_list = whole, first.num_sge = 1, first.send_flags = 0, first.next = &second;
    NEED(!ibv_post_send(queue, &first, &bad));
}

/* The same, behind a batch that is given up and an inline request. */
static void post_extended(struct ibv_qp *queue, struct ibv_sge *whole, struct ibv_sge *halves, uint32_t key) {
    struct ibv_qp_ex *q = ibv_qp_to_qp_ex(queue);
    for (int step = 0; step < 4; step++) {
        if (step < 2) ibv_wr_start(q);
        /* Soft-RoCE needs the flag for inline data too. */
        q->wr_flags = step == 3 ? IBV_SEND_SIGNALED : step == 1 ? IBV_SEND_INLINE : 0;
        ibv_wr_rdma_write(q, key, (uintptr_t)memory + LEN);
        if (step == 0) ibv_wr_set_sge(q, whole->lkey, whole->addr, 100 * LEN), ibv_wr_abort(q);
        if (step == 1) ibv_wr_set_inline_data(q, memory, INLINE);
        if (step == 2) ibv_wr_set_sge(q, whole->lkey, whole->addr, LEN);
        if (step == 3) ibv_wr_set_sge_list(q, 2, halves);
    }
    NEED(!ibv_wr_complete(q));
}

int main(int count, char **arguments) {
    NEED(count == 2);
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (device && *device && strcmp(ibv_get_device_name(*device), "rxe0")) device++;
    struct ibv_context *context;
    NEED(device && *device && (context = ibv_open_device(*device)));
    struct ibv_pd *domain = ibv_alloc_pd(context);
    struct ibv_cq *completions = ibv_create_cq(context, 16, NULL, NULL, 0);
    struct ibv_mr *region = ibv_reg_mr(domain, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_qp_init_attr_ex wish = { .send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RC,
        .cap = { 8, 1, 2, 1, INLINE }, .pd = domain, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS };
    struct ibv_qp *queue = ibv_create_qp_ex(context, &wish);
    NEED(region && queue);
    connect_to_itself(queue);

    struct ibv_sge whole = { (uintptr_t)memory, LEN, region->lkey };
    struct ibv_sge halves[] = { { whole.addr, LEN / 2, whole.lkey }, { whole.addr + LEN / 2, LEN / 2, whole.lkey } };
    double started = now();
    for (int round = 1; round <= ROUNDS; round++) {
        memset(memory, round, LEN);
        (strcmp(arguments[1], "classic") ? post_extended : post_classic)(queue, &whole, halves, region->rkey);
        struct ibv_wc completion;
        while (!ibv_poll_cq(completions, 1, &completion)) {}
        NEED(completion.status == IBV_WC_SUCCESS && !memcmp(memory, memory + LEN, LEN));
    }
    printf("%.2f\n", ROUNDS * 2 * LEN * 8e-6 / (now() - started));
}
