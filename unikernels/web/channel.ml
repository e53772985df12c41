(** A TCP flow as the channel that cohttp reads and writes, with limits on what a client may cost. *)

open Lwt.Syntax

(** For a request's line and headers together. *)
let longest_head = 32 * 1024

let most_lines = 256

(** For a client that neither sends nor takes a byte. *)
let patience_ns = 60_000_000_000

exception Head_too_long

module Make (Time : Nabla.Device.TIME) (Tcp : Nabla.Device.TCP) = struct
  type 'a t = 'a Lwt.t

  type channel = {
    flow : Tcp.flow;
    buffer : Cstruct.t;
    scratch : Cstruct.t;  (** For the application to assemble its output in. It holds whole sectors of any size. *)
    mutable is_done : bool;  (** Makes the stream seem to have ended. *)
    mutable unread : Cstruct.t;
    mutable unanswered : int;  (** Bytes of lines that were read since the last write. *)
    mutable lines : int;  (** How many lines those are. *)
  }

  type ic = channel
  type oc = channel
  type conn = unit
  type error = string

  let ( >>= ) = Lwt.bind
  let return = Lwt.return
  let pp_error = Format.pp_print_string

  let catch action =
    Lwt.catch
      (fun () -> Lwt.map Result.ok (action ()))
      (function Nabla.Device.Error cause -> Lwt.return_error cause | error -> Lwt.fail error)

  (* Reused, because the collector frees large garbage too late for a guest with little memory. *)
  let buffers =
    Lwt_pool.create max_int (fun () -> Lwt.return (Cstruct.create_unsafe 4096, Cstruct.create_unsafe (32 * 1024)))

  let with_channel flow use =
    Lwt_pool.use buffers (fun (buffer, scratch) ->
        use { flow; buffer; scratch; is_done = false; unread = Cstruct.empty; unanswered = 0; lines = 0 })

  let patiently promise =
    let give_up () = Nabla.Device.fail "the client went quiet" in
    if Lwt.is_sleeping promise then Lwt.pick [ promise; Time.sleep_ns patience_ns >>= give_up ] else promise

  (* Leaves nothing unread only at the end of the stream. *)
  let fill channel =
    if Cstruct.length channel.unread > 0 then Lwt.return_unit
    else
      let+ length = patiently (Tcp.read channel.flow channel.buffer) in
      channel.unread <- Cstruct.sub channel.buffer 0 length

  let take channel length =
    let taken, rest = Cstruct.split channel.unread (max 0 (min length (Cstruct.length channel.unread))) in
    channel.unread <- rest;
    Cstruct.to_string taken

  let read channel length =
    let+ () = fill channel in
    take channel length

  let rec line_length bytes from =
    if from = Cstruct.length bytes then from
    else if Cstruct.get_char bytes from = '\n' then from + 1
    else line_length bytes (from + 1)

  let read_line channel =
    let line = Buffer.create 80 in
    let rec extend () =
      let* () = fill channel in
      let piece = take channel (line_length channel.unread 0) in
      channel.unanswered <- channel.unanswered + String.length piece;
      Buffer.add_string line piece;
      if channel.unanswered > longest_head || channel.lines > most_lines then Lwt.fail Head_too_long
      else if piece = "" then Lwt.return_none
      else if String.ends_with ~suffix:"\n" piece then Lwt.return_some (String.trim (Buffer.contents line))
      else extend ()
    in
    channel.lines <- channel.lines + 1;
    if channel.is_done then Lwt.return_none else extend ()

  let rec send channel bytes =
    channel.unanswered <- 0;
    channel.lines <- 0;
    if Cstruct.length bytes = 0 then Lwt.return_unit
    else
      let* taken = patiently (Tcp.write channel.flow bytes) in
      send channel (Cstruct.shift bytes taken)

  let write channel text = send channel (Cstruct.of_string text)
  let flush _ = Lwt.return_unit
end
