//! Prints `slipring-verbs`' declarations of libibverbs and librdmacm. See `cargo xtask bindgen`.

use anyhow::Result;
use bindgen::{Builder, CodegenConfig, EnumVariation};

const VERBS: &str = "ibv_(get_device_list|free_device_list|get_device_name|open_device|\
    close_device|query_device|query_port|query_pkey|is_fork_initialized|fork_init|alloc_pd|dealloc_pd|\
    reg_mr_iova2|reg_dmabuf_mr|dereg_mr|create_comp_channel|destroy_comp_channel|create_cq|destroy_cq|\
    get_cq_event|ack_cq_events|create_srq|modify_srq|destroy_srq|create_qp|modify_qp|query_qp|\
    destroy_qp|get_async_event|ack_async_event)|_ibv_query_gid_table";

const CM: &str = "rdma_(create_event_channel|destroy_event_channel|create_id|destroy_id|\
    migrate_id|set_option|bind_addr|listen|get_src_port|resolve_addr|resolve_route|init_qp_attr|\
    connect|establish|accept|reject|get_cm_event|ack_cm_event|get_devices|free_devices)";

/// Flags and constants that no signature mentions.
const EXTRA: &str = "ibv_(access_flags|qp_attr_mask|srq_attr_mask|send_flags|wc_flags|gid_type|\
    device_cap_flags|port_attr|qp_ex)|ib_uverbs_query_port_flags|IBV_LINK_LAYER_.*|RDMA_OPTION_ID.*";

fn builder() -> Builder {
    Builder::default()
        .header_contents("rdma.h", "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>")
        // Their size varies by architecture, so they come from the libc crate.
        .blocklist_type("_*pthread.*|_*atomic_wide.*|sockaddr.*|in6?_(addr|port).*|sa_family_t")
        .default_enum_style(EnumVariation::Consts)
        .prepend_enum_name(false)
        .derive_debug(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .disable_header_comment()
        .merge_extern_blocks(true)
        .use_core()
}

fn main() -> Result<()> {
    println!("// Written by `cargo xtask bindgen` from rdma-core's headers, which are under the");
    println!("// OpenIB.org BSD licence. Do not edit.\n");
    let types = builder()
        .allowlist_function(format!("{VERBS}|{CM}"))
        .allowlist_item(EXTRA)
        .with_codegen_config(CodegenConfig::all())
        .generate()?
        .to_string();
    println!("{}", types.split("\nunsafe extern \"C\" {").next().unwrap_or_default());

    for (table, names) in [("Verbs", VERBS), ("Cm", CM)] {
        let functions = builder()
            .allowlist_function(names)
            .with_codegen_config(CodegenConfig::FUNCTIONS)
            .generate()?
            .to_string();
        let opening = format!("function_table! {{\n    {table}:");
        println!("{}", functions.replacen("unsafe extern \"C\" {", &opening, 1));
    }
    Ok(())
}
