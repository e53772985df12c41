external now : unit -> int = "nabla_now" [@@noalloc]

(* A serial number keeps sleepers with one deadline apart, and in order. *)
module Schedule = Map.Make (struct
  type t = int * int

  let compare (a, b) (c, d) = if a = c then Int.compare b d else Int.compare a c
end)

let sleepers = ref Schedule.empty
let serial = ref 0

let sleep_ns duration =
  let start = now () in
  incr serial;
  let key = (start + min duration (max_int - start), !serial) in
  let promise, resolver = Lwt.task () in
  sleepers := Schedule.add key resolver !sleepers;
  Lwt.on_cancel promise (fun () -> sleepers := Schedule.remove key !sleepers);
  promise

let wake_sleepers () =
  (* Only those due now: a thread that keeps sleeping for no time mustn't starve the devices. *)
  let due, _, later = Schedule.split (now (), max_int) !sleepers in
  sleepers := later;
  Schedule.iter (fun _ resolver -> Lwt.wakeup resolver ()) due

let next_deadline () =
  match Schedule.min_binding_opt !sleepers with Some ((deadline, _), _) -> deadline | None -> max_int
