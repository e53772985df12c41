type info = { sector_size : int; size_sectors : int }
type t = { name : string; handle : int; info : info }

external acquire : string -> (int * info) option = "nabla_block_acquire"
external read_at : int -> int -> Cstruct.t -> int = "nabla_block_read" [@@noalloc]
external write_at : int -> int -> Cstruct.t -> int = "nabla_block_write" [@@noalloc]
external flush_handle : int -> int = "nabla_block_flush" [@@noalloc]

let connect name =
  match acquire name with
  | Some (handle, info) -> { name; handle; info }
  | None -> Device.fail "the manifest has no block device named %S" name

let get_info device = device.info

(* The numbers are those of solo5_result_t. *)
let check device action = function
  | 0 -> ()
  | 2 -> Device.fail "can't %s %s: not whole sectors, past its end, or it is read-only" action device.name
  | _ -> Device.fail "can't %s %s: input/output error" action device.name

let transfer action call device sector buffers =
  let step offset buffer =
    if Cstruct.length buffer > 0 then check device action (call device.handle offset buffer);
    offset + Cstruct.length buffer
  in
  Lwt.wrap (fun () ->
      if sector < 0 || sector > device.info.size_sectors then Device.fail "%s has no sector %d" device.name sector;
      ignore (List.fold_left step (sector * device.info.sector_size) buffers))

let read = transfer "read" read_at
let write = transfer "write" write_at
let flush device = Lwt.wrap (fun () -> check device "flush" (flush_handle device.handle))
