// SPDX-License-Identifier: GPL-2.0
/*
 * Stands in for a GPU's driver. As with a real one, LNet is given pages that hold nothing, and
 * only the driver knows where their bytes are: here, in the page that each one's private field
 * names. Its DMA addresses are those of a software RDMA device.
 */

#include <linux/mm.h>
#include <linux/module.h>

#include <lnet/lnet_rdma.h>

static DEFINE_SPINLOCK(counts_lock);

static unsigned int mapped, unmapped;
module_param(mapped, uint, 0444);
module_param(unmapped, uint, 0444);

static bool refuse;
module_param(refuse, bool, 0644);

static bool is_ours(struct page *page)
{
	return page_private(page);
}

static int map(struct device *device, struct scatterlist *list, int entries,
	       enum dma_data_direction direction, unsigned long attributes)
{
	struct scatterlist *entry;
	int i;

	if (refuse)
		return NVFS_IO_ERR;
	for_each_sg(list, entry, entries, i) {
		struct page *real = (struct page *)page_private(sg_page(entry));

		if (WARN_ON(!real || entry->offset + entry->length > PAGE_SIZE))
			return NVFS_IO_ERR;
		sg_dma_address(entry) = (uintptr_t)page_address(real) + entry->offset;
		sg_dma_len(entry) = entry->length;
	}
	guard(spinlock)(&counts_lock);
	mapped += entries;
	return entries;
}

static int unmap(struct device *device, struct scatterlist *list, int entries,
		 enum dma_data_direction direction)
{
	guard(spinlock)(&counts_lock);
	unmapped += entries;
	return entries;
}

static unsigned int index_of(struct page *page)
{
	return 0;
}

static unsigned int priority(struct device *device, unsigned int index)
{
	return 0;
}

static struct nvfs_dma_rw_ops ops = {
	.ft_bmap = nvfs_ft_prep_sglist | nvfs_ft_map_sglist | nvfs_ft_is_gpu_page |
		   nvfs_ft_device_priority,
	.nvfs_dma_map_sg_attrs = map,
	.nvfs_dma_unmap_sg = unmap,
	.nvfs_is_gpu_page = is_ours,
	.nvfs_gpu_index = index_of,
	.nvfs_device_priority = priority,
};

static int __init gpu_init(void)
{
	return REGISTER_FUNC(&ops);
}

static void __exit gpu_exit(void)
{
	UNREGISTER_FUNC();
}

module_init(gpu_init);
module_exit(gpu_exit);
MODULE_DESCRIPTION("Stands in for a GPU's driver");
MODULE_LICENSE("GPL");
