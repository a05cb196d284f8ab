//! Holds our declarations to those that rdma-sys makes from the installed headers.

use std::mem::offset_of;

macro_rules! same_layout {
    ($($name:ident { $($ours:ident $(= $theirs:ident)?),* })*) => {$(
        let name = stringify!($name);
        assert_eq!(align_of::<super::$name>(), align_of::<rdma_sys::$name>(), "{name}");
        assert_eq!(size_of::<super::$name>(), size_of::<rdma_sys::$name>(), "{name}");
        $(same_layout!(@field $name, $ours, $($theirs,)? $ours);)*
    )*};
    (@field $name:ident, $ours:ident, $theirs:ident $(, $unused:ident)?) => {
        let (ours, theirs) = (offset_of!(super::$name, $ours), offset_of!(rdma_sys::$name, $theirs));
        assert_eq!(ours, theirs, stringify!($name.$ours));
    };
}

#[test]
fn structures_match_rdma_sys() {
    same_layout! {
        ibv_device { transport_type, name }
        ibv_context { device, ops, async_fd }
        ibv_context_ops {
            alloc_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv
        }
        ibv_device_attr {
            max_mr_size, vendor_id, max_qp_wr, device_cap_flags, max_cqe, max_qp_rd_atom,
            max_qp_init_rd_atom, atomic_cap, max_srq_wr, phys_port_cnt
        }
        ibv_port_attr { state, active_mtu, gid_tbl_len, max_msg_sz, lid, link_layer, flags }
        ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_async_event { element, event_type }
        ibv_mr { lkey, rkey }
        ibv_mw { context, rkey }
        ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        ibv_comp_channel { fd }
        ibv_cq { context, cq_context, cqe }
        ibv_wc {
            wr_id, status, opcode, byte_len, __bindgen_anon_1 = imm_data_invalidated_rkey_union,
            qp_num, wc_flags
        }
        ibv_srq { context }
        ibv_srq_init_attr { attr }
        ibv_srq_attr { max_wr, max_sge, srq_limit }
        ibv_qp { context, qp_num }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
        ibv_qp_attr {
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
            rnr_retry
        }
        ibv_ah_attr { grh, dlid, sl, is_global, port_num }
        ibv_global_route { dgid, sgid_index, hop_limit, traffic_class }
        ibv_sge { addr, length, lkey }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, wr,
            __bindgen_anon_1 = imm_data_invalidated_rkey_union,
            __bindgen_anon_2 = bind_mw_tso_union
        }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        rdma_event_channel { fd }
        rdma_cm_id { verbs, route, port_num }
        rdma_cm_event { id, event, status, param }
        rdma_conn_param {
            private_data, private_data_len, responder_resources, initiator_depth, retry_count,
            rnr_retry_count, srq, qp_num
        }
    }
}
