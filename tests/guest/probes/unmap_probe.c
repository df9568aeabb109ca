// SPDX-License-Identifier: GPL-2.0
/* Posts a receive buffer to rroce0 while it is mapped, and again afterwards. Logs both results. */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

static int post_twice(struct ib_device *device, struct ib_srq *srq, struct page *page)
{
	struct ib_sge sge = { .length = PAGE_SIZE, .lkey = srq->pd->local_dma_lkey };
	const struct ib_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	int mapped;

	sge.addr = ib_dma_map_page(device, page, 0, PAGE_SIZE, DMA_FROM_DEVICE);
	if (ib_dma_mapping_error(device, sge.addr))
		return -ENOMEM;
	mapped = ib_post_srq_recv(srq, &wr, NULL);
	ib_dma_unmap_page(device, sge.addr, PAGE_SIZE, DMA_FROM_DEVICE);
	pr_info("unmap_probe: mapped %d, unmapped %d\n", mapped, ib_post_srq_recv(srq, &wr, NULL));
	return 0;
}

static int add(struct ib_device *device)
{
	struct ib_srq_init_attr attr = { .attr = { .max_wr = 2, .max_sge = 1 } };
	struct ib_pd *pd = ib_alloc_pd(device, 0);
	struct page *page;
	struct ib_srq *srq;
	int error = -ENOMEM;

	if (IS_ERR(pd))
		return PTR_ERR(pd);
	page = alloc_page(GFP_KERNEL);
	srq = ib_create_srq(pd, &attr);
	if (!IS_ERR(srq)) {
		if (page)
			error = post_twice(device, srq, page);
		ib_destroy_srq(srq);
	}
	if (page)
		__free_page(page);
	ib_dealloc_pd(pd);
	return error;
}

static struct ib_client client = { .name = "unmap_probe", .add = add };

static int __init probe_init(void)
{
	return ib_register_client(&client);
}

static void __exit probe_exit(void)
{
	ib_unregister_client(&client);
}

module_init(probe_init);
module_exit(probe_exit);
MODULE_DESCRIPTION("Uses a DMA address after its mapping has ended");
MODULE_LICENSE("GPL");
